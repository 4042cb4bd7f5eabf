"""What a client can see of a broker. Each test runs on amqpg and on RabbitMQ, the reference."""
