"""The release gate: `mindgap check`, `mindgap compare` and `mindgap repair`."""
