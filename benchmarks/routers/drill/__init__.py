"""A black-box fault drill for any PD router that takes sglang-router's flags."""
