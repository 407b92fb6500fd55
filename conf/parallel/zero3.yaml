name: zero3
