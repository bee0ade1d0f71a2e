"""KubeRay manifests for TPU slices on GKE."""
