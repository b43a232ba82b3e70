"""What Responses and Messages share: building a chat request, and reading a chat answer."""
