"""Between bytes and model values: protobuf for the wire, MessagePack for the store."""
