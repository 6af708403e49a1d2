"""What `learn` does with features: a head from few labels and many unlabelled images, and an honest score of it."""
