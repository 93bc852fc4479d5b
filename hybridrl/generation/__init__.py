"""Engines that sample tokens. They take ids, and need neither Ray nor a recipe."""
