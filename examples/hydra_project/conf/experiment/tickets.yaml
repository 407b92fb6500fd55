# @package _global_
tags: [tickets]
dataset:
  path: ${paths.data}/tickets.jsonl
