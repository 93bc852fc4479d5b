"""The Megatron Core trainer."""
