"""Where settings come from: flags, variables, a YAML file and secret files, and their reloads."""
