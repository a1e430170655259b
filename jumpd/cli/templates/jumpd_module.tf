# Save this as jumpd.tf in the root module, and keep `jumpd serve` running.
#
# These are ordinary values, so any module's inputs can take them. They are the same in every run, so a
# saved plan stays good. The key is read from its file when it is needed.
#
#   module "cluster" {
#     source              = "./cluster"
#     bastion_host        = local.jumpd.host
#     bastion_port        = local.jumpd.port
#     bastion_user        = local.jumpd.user
#     bastion_private_key = local.jumpd.private_key
#   }
#
# The inputs' names are the module's own. Where its connection block has a certificate, pass
# local.jumpd.certificate as the bastion's. Where it has a host_key, append local.jumpd.known_host.
#
# A module that copies an input into a resource, such as its triggers, also copies it into the plan and
# the state. If that happens to the key, remove $key_file and run `jumpd reload`.
#
# On Linux, `jumpd run --capture` needs none of this. It is also safer on a shared machine, where any
# user could take this port before your daemon does.

locals {
  jumpd = {
    host        = $hcl_host
    port        = $port
    user        = $hcl_user
    private_key = file($hcl_key_file)
    certificate = file($hcl_certificate_file)
    known_host  = "\n[$host]:$port ${trimspace(file($hcl_host_key_file))}"
  }
}
