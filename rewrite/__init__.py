"""The engine: rules, constraints, targets, costs and the loop. It knows no rule and no vendor."""
