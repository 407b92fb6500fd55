"""Turns a source of rows into the tokens that are trained on: reads, interprets, renders, labels and audits them."""
