"""Every kind of queue, client, fan-out and limit at once, under a small memory limit, with kills.

- plan: the queues and exchanges that a seed gives
- account: what the broker owes each queue
- clients: the publishers and consumers
- run: the broker's lives, and what is measured

The seed fixes the plan and each client's choices. How they interleave is up to the machine.
"""
