"""Values, gradients, Hessians and scores of a traced likelihood, in blocks of rows."""
