"""The built-in roles: thin workers over the trainer and the engines, and their groups."""
