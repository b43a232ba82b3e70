"""The rank processes of one node: starting them, talking to them and explaining their exits."""
