"""From an operation to launches: implementations, plans, their selection and their execution."""
