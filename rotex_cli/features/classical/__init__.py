"""The methods of Fountain, Tan and Baker, and of You et al."""
