"""Every patch to torch, in one file for each subject."""
