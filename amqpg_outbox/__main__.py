from amqpg_outbox.cli import main

main(prog_name="amqpg-outbox")
