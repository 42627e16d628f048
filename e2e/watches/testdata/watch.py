"""Prints the events of one ConfigMap watch. Usage: watch.py KUBECONFIG NAMESPACE VERSION"""

import sys

from kubernetes import client, config, watch

kubeconfig, namespace, version = sys.argv[1:]
config.load_kube_config(kubeconfig)
# Given a timeout, the library does not reopen a watch that ends.
for event in watch.Watch().stream(
    client.CoreV1Api().list_namespaced_config_map, namespace, resource_version=version, timeout_seconds=600
):
    print(event["type"], event["object"].metadata.name, flush=True)
