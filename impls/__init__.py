"""The built-in implementations. `lists.yaml` orders them; each uses only what a plugin may."""
