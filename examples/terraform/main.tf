# A bastion whose address and key are known only during the apply, and an app behind it.
# Run it with: jumpd run -- terraform apply

terraform {
  required_version = ">= 1.10"
}

# `jumpd run` sets these. `jumpd setup terraform` prints the full set, and explains it.
variable "jumpd_host" {
  type      = string
  ephemeral = true
}

variable "jumpd_port" {
  type      = number
  ephemeral = true
}

variable "jumpd_private_key" {
  type      = string
  ephemeral = true
}

# Stand-ins for two cloud instances and their key pairs.
resource "terraform_data" "bastion" {
  provisioner "local-exec" {
    command = "./host.sh up bastion ${self.id}"
  }
  provisioner "local-exec" {
    when    = destroy
    command = "./host.sh down bastion"
  }
}

resource "terraform_data" "app" {
  provisioner "local-exec" {
    command = "./host.sh up app ${self.id}"
  }
  provisioner "local-exec" {
    when    = destroy
    command = "./host.sh down app"
  }
}

locals {
  bastion = jsondecode(file(".hosts/${terraform_data.bastion.id}.json"))
  app     = jsondecode(file(".hosts/${terraform_data.app.id}.json"))
  hop     = "${local.bastion.user}@${local.bastion.address}:${local.bastion.port}"
}

# A new bastion on an old address has a new host key, which jumpd would refuse. This runs only when the
# bastion is made, so a key that changes at any other time is still refused.
resource "terraform_data" "forget_old_bastion" {
  triggers_replace = terraform_data.bastion.id

  provisioner "local-exec" {
    command = "jumpd forget ${local.hop}"
  }
}

resource "terraform_data" "deploy" {
  triggers_replace = [terraform_data.app.id, terraform_data.forget_old_bastion.id]

  # Each `jumpd run` has a new daemon, so the key is added by the resource that needs it.
  provisioner "local-exec" {
    command     = "jumpd add-key --env BASTION_KEY"
    environment = { BASTION_KEY = local.bastion.private_key }
  }

  provisioner "remote-exec" {
    connection {
      host        = local.app.address
      port        = local.app.port
      user        = local.app.user
      private_key = local.app.private_key
      agent       = false
      timeout     = "1m"
      script_path = abspath(".hosts/app/deploy-%RAND%.sh")

      bastion_host        = var.jumpd_host
      bastion_port        = var.jumpd_port
      bastion_private_key = var.jumpd_private_key
      bastion_user        = "via=${local.hop}"
    }
    inline = ["echo hello from $HOST_NAME"]
  }
}
