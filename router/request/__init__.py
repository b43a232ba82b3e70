"""A client's request as the rest of the router sees it: its body, prompt and headers."""
