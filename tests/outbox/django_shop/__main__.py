"""Its manage.py."""

import os
import sys

if os.environ.get("SHOP_PATCHED"):
    from gevent import monkey

    monkey.patch_all()

from django.core.management import execute_from_command_line

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.outbox.django_shop.settings"
execute_from_command_line(["manage.py", *sys.argv[1:]])
