"""Reading and checking what users pass: columns, ids and formulas."""
