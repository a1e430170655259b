# An ordinary project: nothing in it names jumpd or a bastion.

locals {
  app = jsondecode(file(".hosts/app.json"))
}

module "app" {
  source      = "./modules/app"
  host        = local.app.address
  port        = local.app.port
  user        = local.app.user
  private_key = local.app.private_key
}
