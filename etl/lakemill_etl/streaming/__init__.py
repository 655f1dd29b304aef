"""Reading Kafka topics into `raw` and `rejects`. Offsets commit with the rows, so each message lands once."""
