"""Apache Kafka, through confluent-kafka.

source, consumer    reading: the source and its follower, and fetching from partitions
sink, batch         writing: the sink and a live job's writer, and a batch job's transaction
encoding, producer  records to messages, and sending those in a transaction
client, topics      clients made from the user's settings, and what brokers say of topics
formats             JSON, text and bytes
avro, registry      Avro, and its schema registry
"""
