"""A router on several cores: edge processes serve the requests, and their parent schedules them."""
