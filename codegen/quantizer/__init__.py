"""The quantizer: finds the fields of any format that come nearest to given weights."""
