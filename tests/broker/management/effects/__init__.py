"""What changes through the API do to AMQP clients, on both brokers."""
