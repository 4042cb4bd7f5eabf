from django.core.wsgi import get_wsgi_application

from amqpg.gunicorn import in_each_worker
from amqpg_outbox.django import services

application = get_wsgi_application()
for job in services().values():
    in_each_worker(job)
