"""The checks that give a status to the members that the engine leaves inconclusive."""
