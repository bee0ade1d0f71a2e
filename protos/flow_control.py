"""How far the scheduler may be ahead of an ingress.

A busy ingress reads one message in each turn of its event loop, however small that is. Without
this it would fall ever further behind, and with it the steps that it has missed come as one.
"""

# An ingress tells its count after so many messages.
ACKNOWLEDGE_EVERY = 4
MAX_UNREAD_MESSAGES = 2 * ACKNOWLEDGE_EVERY
