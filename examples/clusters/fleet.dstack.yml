# The instances for either task here, on one fast network. None runs while there is no task.
type: fleet
name: hybridrl
nodes: 0..2
placement: cluster
spot_policy: auto
resources:
  gpu: 80GB..:8
