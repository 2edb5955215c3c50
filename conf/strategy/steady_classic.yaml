# @package _global_
defaults:
  - steady
  - _self_

recipe: scratch
