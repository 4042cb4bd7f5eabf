"""A Django project of one app. It runs in processes of its own: see test_django.py."""
