"""The hand-off of KV from prefill to decode: rooms, links and layouts."""
