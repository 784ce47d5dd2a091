"""The selective scan and its decode step."""
