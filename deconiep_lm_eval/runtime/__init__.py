"""What any command needs: errors, locks, whole files, keys, progress, and keeping secrets out."""
