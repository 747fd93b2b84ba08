"""What replays a call with lists, once `calls/list_replays.py` has found one like it."""
