"""`amqpg serve` freezes objects for good, so none of them may die in a cycle."""
