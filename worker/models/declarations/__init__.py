"""The weights that a decoder declares. Loading, sharding and sizes all follow from these.

Nothing here needs torch, so the launcher and the ingress can size a model without importing it.
"""
