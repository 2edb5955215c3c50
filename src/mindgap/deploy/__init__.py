"""Keeping a deployed model up to date: update it, check the update before release, and export it."""
