"""From chats in any format to the tokens that are learnt."""
