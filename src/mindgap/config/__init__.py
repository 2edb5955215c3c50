"""From overrides to checked, typed settings. The only package that knows Hydra."""
