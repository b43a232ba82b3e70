"""Process groups: how ranks find each other, and the channel that carries KV between two."""
