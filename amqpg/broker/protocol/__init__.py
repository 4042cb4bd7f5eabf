"""The broker's side of AMQP: a greenlet per connection turns frames into calls on the model."""
