"""Advantages, losses and KL estimates: functions of tensors, and the presets that combine them."""
