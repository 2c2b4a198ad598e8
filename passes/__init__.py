"""Rules, in folders by purpose. A rule proposes, a check judges, and the driver commits."""
