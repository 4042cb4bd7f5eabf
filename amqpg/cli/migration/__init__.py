"""`amqpg migrate`

- command: the flags, the order of the steps, and the report
- plan: the definitions to import, and what the destination would refuse
- quorum: turning that plan's queues into quorum queues
- backlog: moving one virtual host's messages, and checking the counts
- routes: which of them can go through their own exchange again
- waits: how long those in a delay queue have left to wait
- delayed: moving what waits in a delayed exchange
"""
