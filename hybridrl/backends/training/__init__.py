"""What the trainers have in common: packing, attention, the output head and the passes."""
