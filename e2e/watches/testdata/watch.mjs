// Prints the events of one watch. Usage: node watch.mjs KUBECONFIG PATH VERSION
import { KubeConfig, Watch } from "@kubernetes/client-node";

const [kubeconfig, path, resourceVersion] = process.argv.slice(2);
const config = new KubeConfig();
config.loadFromFile(kubeconfig);
await new Watch(config).watch(
  path,
  { resourceVersion },
  (type, object) => console.log(type, object.metadata.name),
  (error) => {
    console.error("the watch ended:", error);
    process.exit(1);
  },
);
