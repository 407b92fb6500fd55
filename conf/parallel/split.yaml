name: split
